"""Stand-ins for all that surrounds the real coordinator and the real count of an election."""
