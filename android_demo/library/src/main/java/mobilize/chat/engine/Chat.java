package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/**
 * Answers messages, and runs the tools that the model calls. Use it from one thread.
 *
 * <p>The list of turns is the chat's state, and the runtime's conversation is a cache of it. After a stop or an error
 * the conversation is dropped, and the next message builds another from the turns. The model stays loaded.
 */
final class Chat implements AutoCloseable {
    /** A small model can call a tool for ever. */
    static final int MAX_TOOL_ROUNDS = 5;
    /** More than the tokens that a template puts around one message. */
    private static final int FRAME_TOKENS = 64;

    interface Listener {
        void onProgress(Turn soFar);
    }

    final Engine engine;
    private final String system;
    private final Map<String, Tool> tools = new LinkedHashMap<>();
    private final JSONArray declarations = new JSONArray();
    private boolean wasThinking;
    Conversation conversation;

    /** Takes over the engine, and closes it when the chat is closed. */
    Chat(Engine engine, Bot bot) {
        this.engine = engine;
        this.system = bot.system;
        if (engine.model.callsTools) {
            for (Tool tool : bot.tools) {
                tools.put(tool.declaration().optString("name"), tool);
                declarations.put(Json.object("type", "function", "function", tool.declaration()));
            }
        }
    }

    /** Answers a message. {@code earlier} must be every turn returned so far, unless {@link #forget} was called. */
    Turn send(List<Turn> earlier, String message, boolean think, AtomicBoolean stop, Listener listener) {
        boolean thinking = think && engine.model.thinks;
        if (thinking != wasThinking && engine.switchChangesStart) {
            forget(); // The runtime would leave the old start in the cache, with no error.
        }
        wasThinking = thinking;
        Answering answering = new Answering(earlier, message, thinking, stop, listener);
        Turn turn = answering.run();
        if (turn.status != Turn.Status.DONE || answering.rewoundTooFar()) {
            forget();
        }
        return turn;
    }

    /** Drops what the model has seen. */
    void forget() {
        if (conversation != null) {
            conversation.close();
            conversation = null;
        }
    }

    @Override
    public void close() {
        forget();
        engine.close();
    }

    private Turn.Call call(JSONObject function) {
        String name = function.optString("name");
        JSONObject given = function.optJSONObject("arguments");
        JSONObject arguments = given == null ? new JSONObject() : given;
        if (!tools.containsKey(name)) {
            return new Turn.Call(name, arguments, "Error: the tools are " + String.join(", ", tools.keySet()));
        }
        try {
            return new Turn.Call(name, arguments, tools.get(name).call(arguments));
        } catch (IllegalArgumentException e) {
            return new Turn.Call(name, arguments, "Error: " + e.getMessage());
        }
    }

    /** The turn that is being answered. */
    private final class Answering {
        private final JSONArray seen;
        private final String message;
        private final boolean think;
        private final AtomicBoolean stop;
        private final Listener listener;
        private final List<Turn.Step> steps = new ArrayList<>();
        private final long startNanos = System.nanoTime();
        private Reply reply = new Reply();
        private double firstTokenSeconds;
        private int decodedTokens;
        private double decodeSeconds;
        private int contextTokens;
        private long sentTokens;
        private boolean hasThought;

        Answering(List<Turn> earlier, String message, boolean think, AtomicBoolean stop, Listener listener) {
            this.seen = History.of(system, earlier, !tools.isEmpty());
            this.message = message;
            this.think = think;
            this.stop = stop;
            this.listener = listener;
        }

        Turn run() {
            try {
                return turn(toolLoop(), "");
            } catch (ChatException e) {
                return e.isContextFull() ? turn(Turn.Status.FULL, "") : turn(Turn.Status.FAILED, e.getMessage());
            }
        }

        /**
         * Whether the runtime may have rewound further than the bundle allows, for which a GPU gives no error. After a
         * reply, it rewinds to drop the thought, even an empty one that can't be seen here. The distance is an upper
         * bound: each byte sent counts as a token.
         */
        boolean rewoundTooFar() {
            return (engine.model.thinks || hasThought) && sentTokens + decodedTokens > engine.model.rewind;
        }

        private Turn.Status toolLoop() throws ChatException {
            JSONObject next = History.user(message);
            while (!stop.get()) {
                ask(next);
                if (stop.get()) {
                    break;
                } else if (Math.max(contextTokens, conversation.reach()) >= engine.model.context) {
                    return Turn.Status.FULL;
                } else if (reply.calls.isEmpty()) {
                    return Turn.Status.DONE;
                } else if (tools.isEmpty()) {
                    throw new ChatException("The model called a tool, and this app has none.");
                } else if (steps.size() == MAX_TOOL_ROUNDS) {
                    throw new ChatException("The model called tools " + MAX_TOOL_ROUNDS + " times and gave no answer.");
                }
                List<Turn.Call> calls = new ArrayList<>();
                for (JSONObject function : reply.calls) {
                    calls.add(call(function));
                }
                Turn.Step step = new Turn.Step(reply.thought.toString(), reply.text.toString(), calls);
                steps.add(step);
                reply = new Reply();
                listener.onProgress(turn(Turn.Status.RUNNING, ""));
                seen.put(next).put(History.assistant(step));
                next = History.results(step);
                // A workaround: the runtime records several calls as one, and feeds that record after a thought.
                if ((think && calls.size() > 1) || rewoundTooFar()) {
                    forget();
                }
            }
            return Turn.Status.STOPPED;
        }

        private void ask(JSONObject next) throws ChatException {
            sentTokens += next.toString().getBytes(UTF_8).length + FRAME_TOKENS;
            boolean continued = conversation != null;
            try {
                stream(next);
            } catch (ChatException e) {
                if (!continued || !reply.isEmpty() || e.isContextFull()) {
                    throw e;
                }
                forget(); // Some templates, such as Mistral's, rewrite earlier turns, which takes a new conversation.
                stream(next);
            }
        }

        private void stream(JSONObject next) throws ChatException {
            reply = new Reply() {
                @Override
                void add(JSONObject chunk) throws JSONException {
                    super.add(chunk);
                    if (firstTokenSeconds == 0) {
                        firstTokenSeconds = (System.nanoTime() - startNanos) / 1e9;
                    }
                    listener.onProgress(turn(Turn.Status.RUNNING, ""));
                }
            };
            if (conversation == null) {
                conversation = new Conversation(engine, seen, declarations);
            }
            double[] before = conversation.decoded();
            try {
                conversation.send(next, think, 0, stop, reply);
            } finally {
                double[] after = conversation.decoded();
                hasThought |= reply.thought.length() > 0;
                decodedTokens += (int) (after[0] - before[0]);
                decodeSeconds += after[1] - before[1];
                contextTokens = Math.max(conversation.tokenCount(), 0);
            }
        }

        private Turn turn(Turn.Status status, String error) {
            List<Turn.Step> all = new ArrayList<>(steps);
            if (reply.thought.length() + reply.text.length() > 0 || status == Turn.Status.DONE) {
                List<Turn.Call> none = Collections.emptyList();
                all.add(new Turn.Step(reply.thought.toString(), reply.text.toString(), none));
            }
            Turn.Stats stats = new Turn.Stats(firstTokenSeconds, decodedTokens, decodeSeconds, contextTokens);
            return new Turn(message, all, status, error, stats);
        }
    }
}
