// The default module ids are hashed from absolute paths. With these, every checkout builds the same files.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
