def load_nvidia_dynamic_lib(name):
    pass
