"""Finding the script's environments, and checking what goes in and out of them."""
