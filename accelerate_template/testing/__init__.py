"""What a project's tests call."""
