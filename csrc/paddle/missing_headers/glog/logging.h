// Paddle's dim_expr.h includes this header and uses nothing of it, and Paddle's wheels lack it.
