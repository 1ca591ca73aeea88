def visible_gpus():
    import shutil; return shutil.which('nvidia-smi')
