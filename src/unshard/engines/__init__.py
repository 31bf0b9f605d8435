"""What the serving engines make of a folder's config."""
