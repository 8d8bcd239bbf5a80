"""How a verdict is shown: on the terminal, in JUnit files, in logs and on the page."""
