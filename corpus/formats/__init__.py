"""A reader for each format of users' files. docs/data.md lists them."""
