"""A folder's mean token loss on the user's text, with the weights left in their files."""
