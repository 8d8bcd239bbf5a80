"""Pure functions from what the ranks did to a verdict. How that is worded is not decided here."""
