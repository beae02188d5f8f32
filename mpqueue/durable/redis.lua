-- Every call of the Redis store, each atomic. docs/store-format.md describes the keys.
--
-- ARGV is the call's name, the constants, and the call's own arguments. Batches travel as one JSON text each
-- way, because a client spends more on each element of a reply than the server does on a job.

local call, FORMAT, MAX_DEATHS, PAGE_BYTES = redis.call, ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local P, LOCK = 'mpqueue:', ARGV[5]
local UNUSED = P .. 'unused'  -- a key that never exists, so a write to it can change nothing
local STATES = {'todo', 'running', 'done', 'retry', 'fail', 'hold'}
local FIELDS = {'seq', 'name', 'queue', 'payload', 'state', 'attempts', 'failures', 'deaths', 'runner',
                'error', 'result', 'pushed', 'started', 'ended', 'basis', 'receipt'}

-- A server at `maxmemory` refuses a script only at its first write, and only if that command could take
-- memory. A call that must work on a full server therefore starts with a write that cannot.
local function allow_when_full() call('DEL', UNUSED) end

-- In format 1, a digest could follow the JSON, with a space for each 0 bit and a tab for each 1.
local function take_digest(job, field)
    local text = call('HGET', job, field) or ''
    local blanks = text:sub(-64):match('^[ \t]+$')
    if not blanks then return '' end
    call('HSET', job, field, text:sub(1, -65))
    return (blanks:gsub('.', {[' '] = '0', ['\t'] = '1'}):gsub('....', function(bits)
        return string.format('%x', tonumber(bits, 2))
    end))
end

-- One step from format 1, short enough not to hold up the server. The key `format` says where the next starts.
local function migrate(cursor)
    allow_when_full()
    local page = call('SCAN', cursor, 'MATCH', P .. 'job:*', 'COUNT', 500)
    for _, job in ipairs(page[2]) do
        local basis, inputs = take_digest(job, 'payload'), take_digest(job, 'result')
        if basis ~= '' then call('HSET', job, 'basis', basis) end
        if basis ~= '' and call('HGET', job, 'state') == 'done' then
            call('HSET', job, 'receipt', string.format('{"basis": "%s", "inputs": "%s"}', basis, inputs))
        end
    end
    call('SET', P .. 'format', page[1] == '0' and '2' or '2 from ' .. page[1])
end

local found = call('GET', P .. 'format')
local cursor = found == '1' and '0' or found and found:match('^2 from (%d+)$')
if cursor then
    migrate(cursor)
    return false
elseif found and found ~= FORMAT then
    return redis.error_reply('FORMAT ' .. found)
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local stamp = string.format('%.6f', now)
-- Changes of counts and indexes are gathered and written at the end, which saves half of a job's cost.
local recount, pending = {}, {ZREM = {}, SREM = {}, ZADD = {}, SADD = {}}
local dues = {}  -- the end of each wait as text, which is slow to make
local news = false  -- whether waiting runners should look again

local function key(id) return P .. 'job:' .. id end

local function lane(queue, name) return #queue .. ':' .. queue .. name end

local function count(state, job, change)
    local field = state .. ':' .. job.lane
    recount[field] = (recount[field] or 0) + change
end

local function load(id)
    local got = call('HMGET', key(id), 'seq', 'state', 'queue', 'name', 'runner', 'transient', 'error',
                     'receipt')
    return got[1] and {id = id, seq = got[1], state = got[2], lane = lane(got[3], got[4]), runner = got[5],
                       transient = got[6] == '1', error = got[7], receipt = got[8]}
end

local function later(command, index, first, second)
    local words = pending[command][index] or {}
    pending[command][index] = words
    words[#words + 1] = first
    words[#words + 1] = second
end

-- `leave` and `enter` keep the indexes in step with a job's state.
local function leave(job)
    count(job.state, job, -1)
    later('ZREM', 'state:' .. job.state, job.id)
    if job.state == 'running' then
        later('SREM', 'held:' .. job.runner, job.id)
        call('HDEL', key(job.id), 'runner')
    else
        later('ZREM', 'ready:' .. job.lane, job.id)
        later('ZREM', 'timers', job.id)
    end
end

local function enter(job, state, wait, ...)
    count(state, job, 1)
    call('HSET', key(job.id), 'state', state, ...)
    later('ZADD', 'state:' .. state, job.seq, job.id)
    if wait then
        dues[wait] = dues[wait] or string.format('%.6f', now + wait)
        later('ZADD', 'timers', dues[wait], job.id)
    elseif state == 'todo' then
        later('ZADD', 'ready:' .. job.lane, job.seq, job.id)
    end
    news = news or state == 'todo' or state == 'retry'
end

local function remove(job)
    leave(job)
    call('DEL', key(job.id))
end

local function note(job, field, text)
    if text ~= cjson.null then
        call('HSET', key(job.id), field, text)
    elseif job[field] then
        call('HDEL', key(job.id), field)
    end
end

-- Add a job's record to a page, and say whether the page is full.
local function append(page, id)
    local record = call('HMGET', key(id), unpack(FIELDS))
    record[#FIELDS + 1] = id
    page.records[#page.records + 1] = record
    page.size = page.size + #record[4] + #(record[11] or '')
    return page.size > PAGE_BYTES
end

local function by_seq(a, b) return tonumber(a.seq) < tonumber(b.seq) end

local function gather(into, scored)
    for i = 1, #scored, 2 do into[#into + 1] = {id = scored[i], seq = scored[i + 1]} end
end

local calls = {}

-- Fail as a push would. Otherwise return the eviction policy, if it lets the server delete jobs.
function calls.check()
    call('SET', UNUSED, '', 'XX')
    local memory = redis.pcall('INFO', 'memory')  -- a user may lack the right to this command
    return type(memory) == 'string' and memory:find('\nmaxmemory:[1-9]')
           and memory:match('\nmaxmemory_policy:(allkeys%S+)') or false
end

function calls.push(jobs)
    call('SET', P .. 'format', FORMAT)
    local seq, added = call('INCRBY', P .. 'seq', #jobs) - #jobs, 0
    for _, new in ipairs(jobs) do
        local id, name, queue, payload, delay, transient, basis = unpack(new)
        if call('EXISTS', key(id)) == 0 then
            added = added + 1
            local job = {id = id, seq = string.format('%d', seq + added), lane = lane(queue, name)}
            enter(job, 'todo', delay > 0 and delay, 'seq', job.seq, 'name', name, 'queue', queue,
                  'payload', payload, 'transient', transient and '1' or '0', 'pushed', stamp,
                  'attempts', '0', 'failures', '0', 'deaths', '0')
            note(job, 'basis', basis)
        end
    end
    return added
end

function calls.get(ids)
    local page = {records = {}, size = 0}
    for _, id in ipairs(ids) do
        if call('EXISTS', key(id)) == 1 then append(page, id) end
    end
    return page.records
end

function calls.scan(state, after, limit)
    local next_ones, page = {}, {records = {}, size = 0}
    for _, each in ipairs(state == cjson.null and STATES or {state}) do
        gather(next_ones, call('ZRANGEBYSCORE', P .. 'state:' .. each, string.format('(%d', after), '+inf',
                               'WITHSCORES', 'LIMIT', 0, limit))
    end
    if state == cjson.null then table.sort(next_ones, by_seq) end
    for i = 1, math.min(limit, #next_ones) do
        if append(page, next_ones[i].id) then break end
    end
    return page.records
end

function calls.move(ids, sources, target, cause)
    allow_when_full()
    local allowed, moved = {}, 0
    for _, state in ipairs(sources) do allowed[state] = true end
    for _, id in ipairs(ids) do
        local job = load(id)
        if job and allowed[job.state] then
            moved = moved + 1
            if target == cjson.null then
                remove(job)
            else
                leave(job)
                enter(job, target, nil, 'failures', '0', 'deaths', '0')
                note(job, 'error', cause)
            end
        end
    end
    return moved
end

function calls.tick()
    allow_when_full()
    for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'timers', '-inf', stamp, 'LIMIT', 0, 1000)) do
        local job = load(id)
        if job.state == 'done' then
            remove(job)
        else
            leave(job)
            enter(job, 'todo')
        end
    end
    return true
end

-- Add the first `limit` jobs of a lane that have at most `deaths` deaths.
local function claimable(into, ready, limit, deaths)
    local wanted, from = #into + limit, 0
    repeat
        local ids = call('ZRANGE', P .. 'ready:' .. ready, from, from + wanted - #into - 1)
        from = from + #ids
        for _, id in ipairs(ids) do
            local got = call('HMGET', key(id), 'seq', 'deaths', 'attempts')
            local job = {id = id, seq = got[1], state = 'todo', lane = ready, deaths = tonumber(got[2]),
                         attempts = got[3]}
            if job.deaths <= deaths then into[#into + 1] = job end
        end
    until #ids == 0 or #into == wanted
end

function calls.claim(runner, queue, names, limit, deaths)
    allow_when_full()
    if not call('ZSCORE', P .. 'leases', runner) or call('HEXISTS', P .. 'values', LOCK) == 1 then
        return {}
    end
    local oldest, page = {}, {records = {}, size = 0}
    for _, name in ipairs(names) do claimable(oldest, lane(queue, name), limit, deaths) end
    if #names > 1 then table.sort(oldest, by_seq) end
    for i = 1, math.min(limit, #oldest) do
        local job = oldest[i]
        if job.deaths > 0 and i > 1 then break end
        leave(job)
        enter(job, 'running', nil, 'runner', runner, 'started', stamp,
              'attempts', string.format('%d', job.attempts + 1))
        later('SADD', 'held:' .. runner, job.id)
        if job.attempts ~= '0' then call('HDEL', key(job.id), 'ended', 'result', 'receipt') end
        if append(page, job.id) or job.deaths > 0 then break end
    end
    return page.records
end

function calls.finish(runner, outcomes)
    allow_when_full()
    local refused = {}
    for _, outcome in ipairs(outcomes) do
        local id, state, result, problem, wait, receipt = unpack(outcome)
        local job = load(id)
        if not job or job.runner ~= runner then
            refused[#refused + 1] = id
        elseif state == 'todo' then
            leave(job)
            enter(job, 'todo')
            call('HINCRBY', key(id), 'attempts', '-1')
            call('HDEL', key(id), 'started')
        else
            local timed = wait ~= cjson.null and (state == 'retry' or (state == 'done' and job.transient))
            leave(job)
            enter(job, state, timed and wait, 'ended', stamp)
            note(job, 'result', result)
            note(job, 'receipt', receipt)
            note(job, 'error', problem)
            if state ~= 'done' then call('HINCRBY', key(id), 'failures', '1') end
        end
    end
    return refused
end

function calls.renew(runner, about, seconds)
    allow_when_full()
    call('SET', P .. 'format', FORMAT)
    call('HSET', P .. 'runners', runner, about)
    if call('ZADD', P .. 'leases', now + seconds, runner) == 1 then news = true end
    return call('SMEMBERS', P .. 'held:' .. runner)
end

function calls.leases()
    local leases, scored = {}, call('ZRANGE', P .. 'leases', 0, -1, 'WITHSCORES')
    for i = 1, #scored, 2 do
        local runner, ends = scored[i], scored[i + 1]
        leases[#leases + 1] = {runner, call('HGET', P .. 'runners', runner), ends, tonumber(ends) < now}
    end
    return leases
end

function calls.dismiss(runner, cause)
    allow_when_full()
    local failed = {}
    for _, id in ipairs(call('SMEMBERS', P .. 'held:' .. runner)) do
        local job = load(id)
        leave(job)
        if call('HINCRBY', key(id), 'deaths', '1') < MAX_DEATHS then
            enter(job, 'todo')
        else
            enter(job, 'fail', nil, 'error', cause, 'ended', stamp)
            failed[#failed + 1] = id
        end
    end
    call('ZREM', P .. 'leases', runner)
    call('HDEL', P .. 'runners', runner)
    return failed
end

function calls.survey()
    local first = call('ZRANGE', P .. 'timers', 0, 0, 'WITHSCORES')[2]
    return {call('HGETALL', P .. 'counts'), first and first - now or false, call('HGET', P .. 'values', LOCK)}
end

function calls.value(name)
    return call('HGET', P .. 'values', name)
end

function calls.swap(name, old, new)
    if (call('HGET', P .. 'values', name) or cjson.null) ~= old then return false end
    if name == LOCK or old ~= cjson.null then allow_when_full() end  -- a new key is refused like a push
    call('SET', P .. 'format', FORMAT)
    if new == cjson.null then call('HDEL', P .. 'values', name) else call('HSET', P .. 'values', name, new) end
    news = name == LOCK
    return true
end

local reply = calls[ARGV[1]](unpack(cjson.decode(ARGV[6])))
for _, command in ipairs({'ZREM', 'SREM', 'ZADD', 'SADD'}) do
    for index, words in pairs(pending[command]) do
        for from = 1, #words, 4000 do  -- Lua's stack holds 8000
            call(command, P .. index, unpack(words, from, math.min(from + 3999, #words)))
        end
    end
end
for field, change in pairs(recount) do
    if change ~= 0 and call('HINCRBY', P .. 'counts', field, change) == 0 then
        call('HDEL', P .. 'counts', field)
    end
end
if news then call('XADD', P .. 'news', 'MAXLEN', 1, '*', 'call', ARGV[1]) end
return cjson.encode(reply)
