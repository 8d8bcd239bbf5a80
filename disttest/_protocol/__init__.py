"""What the controller, the zygote and the ranks say to each other, and how."""
