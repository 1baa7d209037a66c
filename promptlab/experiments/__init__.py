"""Profiles, studies and their recorded results."""
