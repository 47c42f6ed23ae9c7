"""The site configuration."""
