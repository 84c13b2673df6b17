-- Leaves the order ARGV[1] in each list of KEYS, for ARGV[2] seconds.
for _, key in ipairs(KEYS) do
  redis.call('RPUSH', key, ARGV[1])
  redis.call('EXPIRE', key, ARGV[2])
end
