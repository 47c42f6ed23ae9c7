"""The part of the search that follows the variables of installed libraries."""
