"""Users' files in; results and weights in and out."""
