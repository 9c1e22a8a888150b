def provider_vmm_type(name):
    return {"e2b": "firecracker"}[name]
