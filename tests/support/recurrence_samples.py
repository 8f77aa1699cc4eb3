"""The samples of the recurrences."""

RECURRENCE_SAMPLES = {}
