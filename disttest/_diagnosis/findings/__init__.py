"""The functions that find each kind of cause in the records of a step."""
