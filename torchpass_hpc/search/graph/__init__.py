"""Encodes objects as a graph of plain data, and decodes that graph into another process's objects.

An object that was there at the end of the set-up is a *set-up object*. Every process has its own, and that
one is changed in place, so whatever else holds it still does. Later objects are reused where they are found,
or else built anew.
"""
