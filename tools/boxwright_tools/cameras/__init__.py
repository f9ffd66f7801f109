"""`boxwright watch`: cameras as a service, with alerts, history and a page."""
