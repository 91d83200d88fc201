package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Pattern;
import mobilize.android.Chunk;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Usage;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.runtime.Decoding;
import mobilize.android.internal.runtime.Refused;
import mobilize.android.internal.runtime.Sampler;

/**
 * A chat's history, and the making of each reply, as in core/chat/chat.py. The cap is the most tokens that a chat can
 * hold. Only the runtime's thread may call {@link #send} and {@link #prompt}.
 */
public final class Session {
    private static final Pattern CONTEXT_FULL = Pattern.compile(Shared.CONTEXT_FULL);

    final Loaded model;
    final Settings settings;
    final Sampler sampler;
    private final Bundle bundle;
    private final int cap;
    /** The names of the tools that the chat runs by itself. */
    private final Set<String> ownTools;
    private List<Map<String, Object>> messages;
    /** The reply to {@link #messages}, or null. The history has as much of it as the app got. */
    private Outbox reply;
    private ToolResults results = new ToolResults();
    /** The messages that have been sent, and wait for the runtime's thread. */
    private final List<List<Map<String, Object>>> waiting = new ArrayList<>();
    private boolean checked;

    public Session(Loaded model, Settings settings, Set<String> ownTools, List<Map<String, Object>> history) {
        this.ownTools = ownTools;
        this.model = model;
        this.settings = settings;
        messages = history;
        bundle = model.engine.bundle;
        cap = model.engine.context;
        sampler = new Sampler(bundle, settings.temperature, settings.topP, settings.topK, settings.seed);
    }

    public synchronized List<Map<String, Object>> history() {
        List<Map<String, Object>> all = answered();
        all.addAll(results.known.values());
        waiting.forEach(all::addAll);
        return all;
    }

    /** Records the result of a reply's call, unless the chat has gone on without it. */
    public synchronized void resolve(Outbox of, int call, Map<String, Object> result) {
        if (of == reply) {
            results.known.put(call, result);
        }
    }

    /** Shows messages in the history from the moment that they are sent. */
    public synchronized void expect(List<Map<String, Object>> added) {
        waiting.add(added);
    }

    public synchronized void stopExpecting(List<Map<String, Object>> added) {
        waiting.removeIf(each -> each == added);
    }

    private synchronized List<Map<String, Object>> answered() {
        List<Map<String, Object>> all = new ArrayList<>(messages);
        if (reply != null) {
            all.add(Chunks.asMessage(reply.delivered(), model.spacesReplies()));
        }
        return all;
    }

    private synchronized void become(List<Map<String, Object>> messages, Outbox reply, ToolResults results) {
        this.messages = messages;
        this.reply = reply;
        this.results = results;
    }

    private synchronized List<Map<String, Object>> followedBy(List<Map<String, Object>> added) {
        List<Map<String, Object>> all = answered();
        all.addAll(results.before(added, all, ownTools));
        return all;
    }

    /** The whole text that the model would read if these messages were sent. */
    public String prompt(List<Map<String, Object>> added) {
        return model.template.prompt(followedBy(added), settings.tools, settings.think).text;
    }

    /**
     * Adds messages to the chat, or with none only its tools' results, and streams the reply. If that fails before it
     * begins, they are left out again, or every later message would fail too.
     */
    public Usage send(List<Map<String, Object>> added, Request request, Outbox outbox) {
        List<Map<String, Object>> before = answered();
        List<Map<String, Object>> all = followedBy(added);
        ToolResults kept = added.isEmpty() ? new ToolResults() : results;
        try {
            if (!checked || all.stream().skip(before.size()).anyMatch(message -> !message.get("role").equals("user"))) {
                model.template.requireShown(all, settings.tools, settings.think);
                checked = true;
            }
            return replyTo(all, added, request, outbox);
        } catch (RuntimeException e) {
            if (!outbox.hasBegun) {
                become(before, null, kept);
            }
            throw e;
        }
    }

    private Usage replyTo(
            List<Map<String, Object>> all, List<Map<String, Object>> added, Request request, Outbox outbox) {
        Decoding decoding = decoding(request);
        int count = all.size();
        Prompt prompt = model.template.prompt(all, settings.tools, decoding.think);
        // The reply gets room for its limit, or else a quarter of the cap, but never more than half of it.
        int step = Math.max(cap / 4, 1);
        int excess =
                prompt.tokens.size() + 1 + Math.min(request.maxTokens > 0 ? request.maxTokens : step, cap / 2) - cap;
        if (settings.dropsOldest && excess > 0) {
            // What follows a dropped turn must be prefilled again, so turns go a whole step at a time.
            int most = prompt.tokens.size() - (excess + step - 1) / step * step;
            all = model.template.withoutOldest(all, settings.tools, decoding.think, most);
            prompt = model.template.prompt(all, settings.tools, decoding.think);
        }
        if (prompt.tokens.size() >= cap) {
            throw full(true);
        }
        for (int form = 0; ; form++) {
            constrain(decoding, request, form, prompt);
            Generation generation = new Generation(this, prompt, decoding, request, outbox::add);
            synchronized (this) {
                become(all, outbox, new ToolResults());
                stopExpecting(added);
            }
            try {
                return generation.run(count - all.size(), outbox.stopped);
            } catch (RuntimeException e) {
                boolean badGrammar = e instanceof Refused refused && refused.reason.contains(Shared.BAD_CONSTRAINT);
                if (!badGrammar || form + 1 == request.constraint.forms) {
                    throw e instanceof Refused refused ? explained(refused, generation.given.isEmpty()) : e;
                }
            }
        }
    }

    /** Throws if a reply filled the context, or broke its constraint. */
    public void requireSound(Usage usage, Request request, List<Chunk> chunks) {
        if (usage.ending == Usage.Ending.CONTEXT_FULL) {
            throw full(false);
        } else if (usage.ending == Usage.Ending.COMPLETE && request.constraint != null) {
            String fault = request.constraint.fault(Chunks.joined(chunks, Chunk.Kind.TEXT));
            if (fault != null) {
                throw badReply("broke its constraint (" + fault + ")");
            }
        }
    }

    private Decoding decoding(Request request) {
        Decoding decoding = new Decoding();
        decoding.maxTokens = request.maxTokens;
        decoding.suppressed = model.suppressed(request.constraint != null);
        decoding.repetitionPenalty = penalty(request.repetitionPenalty, "repetition", 1);
        decoding.presencePenalty = penalty(request.presencePenalty, "presence", 0);
        decoding.frequencyPenalty = penalty(request.frequencyPenalty, "frequency", 0);
        decoding.think = request.think == null ? settings.think : request.think;
        // Two workarounds. The runtime ignores a budget unless the switch is set too. It reads 0 as no limit, so 0
        // turns thinking off, or allows one token if there is no switch.
        if (request.budget != null && request.budget == 0) {
            decoding.think = !bundle.thinks;
            decoding.budget = bundle.thinks ? 0 : 1;
        } else if (request.budget != null) {
            decoding.think =
                    decoding.think == null ? !Boolean.FALSE.equals(bundle.manifest.get("think")) : decoding.think;
            decoding.budget = request.budget;
        }
        return decoding;
    }

    private float penalty(Double given, String kind, float none) {
        Object value = given == null ? Json.at(bundle.manifest, "penalties", kind) : given;
        return value instanceof Number number ? number.floatValue() : none;
    }

    private void constrain(Decoding decoding, Request request, int form, Prompt prompt) {
        if (request.constraint == null) {
            return;
        }
        // Unless the runtime is told that the model thinks, it applies the constraint to the thought too.
        boolean asked = Json.isTrue(decoding.think == null ? bundle.manifest.get("think") : decoding.think);
        decoding.think = prompt.opensThought || (asked && !bundle.channels.isEmpty());
        String stop = model.engine.stopTexts.values().stream().findFirst().orElse("");
        decoding.constraintType = request.constraint.type;
        decoding.constraint = request.constraint.grammar(form, model.vocabulary.byteLevel, stop);
    }

    private RuntimeException explained(Refused error, boolean beforeTheReply) {
        int grammar = error.reason.indexOf(Shared.BAD_CONSTRAINT);
        if (CONTEXT_FULL.matcher(error.reason).find()) {
            return full(beforeTheReply);
        } else if (grammar >= 0) {
            String why = Text.before(error.reason.substring(grammar + Shared.BAD_CONSTRAINT.length()).trim(), "\n");
            return new IllegalArgumentException("LiteRT-LM can't hold a reply to this constraint: " + why);
        }
        for (Map.Entry<String, Object> fault : Json.map(Shared.BAD_REPLIES).entrySet()) {
            if (error.reason.contains(fault.getKey())) {
                return badReply(Json.text(fault.getValue()));
            }
        }
        return error;
    }

    private static MobilizeException badReply(String fault) {
        return new MobilizeException(Kind.BAD_REPLY, "The reply " + fault + ". Ask again, or reword the prompt.");
    }

    private MobilizeException full(boolean refused) {
        return new MobilizeException(Kind.CONTEXT_FULL, refused
                ? "The message doesn't fit, and was left out: with it, the context of " + cap + " tokens is full. "
                        + "Send a shorter one, or start a new chat."
                : "The context of " + cap + " tokens is full. Start a new chat.");
    }
}
