"""The application, its sockets, and the owner of every resource."""
