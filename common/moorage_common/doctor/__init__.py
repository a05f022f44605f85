"""What `moorage doctor` and `moorage-agent doctor` share. Nothing here changes anything."""
