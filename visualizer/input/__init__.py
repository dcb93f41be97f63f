"""Keys, clicks and dialogs."""
