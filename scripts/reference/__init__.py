"""Makes docs/reference from the code: a module for each page. `make docs` writes them."""
