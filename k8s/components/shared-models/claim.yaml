apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-models
spec:
  accessModes: [ReadWriteMany] # add a storageClassName, unless the default class can do this
  resources:
    requests: {storage: 200Gi}
