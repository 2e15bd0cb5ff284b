"""The video task: its data, its Lightning module and its pictures."""
