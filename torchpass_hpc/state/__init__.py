"""What a rank must carry: registration, generators and snapshots."""
