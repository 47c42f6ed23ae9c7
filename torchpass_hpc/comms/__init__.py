"""Process groups: tracking, the set-up record, and swapping their backends."""
