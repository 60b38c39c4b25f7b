"""Figures, the HTML page and the commands' short text."""
