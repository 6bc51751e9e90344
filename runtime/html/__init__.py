"""What the HTML reports share: the page shell, tables and SVG plots."""
