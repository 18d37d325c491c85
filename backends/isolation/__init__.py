"""Keeps one client's work from crashing or crowding out another's."""
