"""`boxwright web`: a gateway that takes uploads for any Boxwright server, and a page to try them on."""
