"""The search for state: finds all that the script's variables lead to, saves it, and restores it."""
