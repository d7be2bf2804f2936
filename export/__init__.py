"""Data only: deployment templates."""
