"""Linear inverse problems: the loop that `inpaint`, `deblur` and `upscale` share, and their data steps."""
