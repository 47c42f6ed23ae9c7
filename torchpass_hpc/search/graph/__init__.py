"""Takes a picture of all that the script's variables lead to, and makes another process look like it.

An object that was there at the end of the set-up is *anchored*: every process has its own, and that one is
changed in place, so whatever else holds it still does. Later objects are reused where they are found, or else
built anew.
"""
