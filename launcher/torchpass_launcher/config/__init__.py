"""What the user and the site ask for: torchpass-run's command line, and the configuration files."""
