"""Reports as HTML: the templates that the report file and the web view share, and the geometry of their charts."""
