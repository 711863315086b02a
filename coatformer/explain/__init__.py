"""Pictures of what the backbone attends to."""
