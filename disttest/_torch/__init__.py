"""All that patches torch or names its private parts. `hooks` lists each of them."""
