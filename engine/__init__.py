from PIL import Image

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below what cameras make; the scripts check segshot's own
