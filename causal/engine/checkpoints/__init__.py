"""Folders of finished work, and how a folder knows which call made it."""
