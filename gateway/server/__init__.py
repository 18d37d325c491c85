"""The application, its sockets, and the holder of every resource."""
