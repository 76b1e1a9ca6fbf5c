"""Sources of images, their prepared form, and the work that every loader does on them."""
