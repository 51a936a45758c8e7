"""Reports as HTML: the templates that the file and the web view share, and the shapes of their charts."""
