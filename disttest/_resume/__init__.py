"""`--check-resume`: runs a test again from each state in which a kill could leave its folder."""
