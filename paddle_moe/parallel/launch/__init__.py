"""Starting the processes of the ranks, and supervising them."""
