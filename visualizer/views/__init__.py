"""One file for each part of the screen: a function from the scene and a size to a picture."""
