package mobilize.android.internal.runtime;

import java.io.File;
import java.util.ArrayList;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;
import mobilize.android.Backend;
import mobilize.android.MobilizeException;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.Bundle;

/** A bundle that LiteRT-LM has loaded. Use it only on the runtime's thread, and close its conversations before it. */
public final class Engine implements AutoCloseable {
    public final Bundle bundle;
    public final Backend backend;
    public final int context;
    /** The tokens that the runtime puts in front of a conversation, and their text. */
    public final List<Integer> startIds;
    public final String startText;
    /** The text of each single token that ends a reply, by its id. */
    public final Map<Integer, String> stopTexts = new LinkedHashMap<>();
    /** Whether the tokenizer puts a space in front of a text, as SentencePiece does. */
    public final boolean addsSpace;

    private final long handle;

    /** Loads the native libraries, which a 32-bit phone has no build of. Call it before anything else. */
    public static void requireRuntime() {
        try {
            System.loadLibrary("mobilize_jni");
        } catch (UnsatisfiedLinkError e) {
            String message = "LiteRT-LM can't run here. It needs a 64-bit phone, and an app that is built for one.";
            throw new MobilizeException(MobilizeException.Kind.UNSUPPORTED, message, e);
        }
    }

    /** Takes seconds. The runtime writes its weight cache to the folder, unless it finds one there. */
    public Engine(Bundle bundle, Backend backend, File cacheFolder, int context, int threads) {
        this.bundle = bundle;
        this.backend = backend;
        this.context = context;
        handle = LiteRtLm.createEngine(
                LiteRtLm.bytes(bundle.header.file.getPath()), LiteRtLm.bytes(backend.name().toLowerCase(Locale.ROOT)),
                LiteRtLm.bytes(cacheFolder.getPath()), context, backend == Backend.CPU ? threads : 0);
        if (handle == 0) {
            throw LiteRtLm.failure("load the model on the " + backend);
        }
        try {
            startIds = idsOf(bundle.start);
            startText = startIds.isEmpty() ? "" : detokenize(startIds);
            for (Bundle.Token stop : bundle.stops) {
                if (idsOf(stop).size() == 1) {
                    stopTexts.put(idsOf(stop).get(0), detokenize(idsOf(stop)));
                }
            }
            List<Integer> afterLineBreak = tokenize("\na");
            addsSpace = !tokenize("a").equals(afterLineBreak.subList(afterLineBreak.size() - 1, afterLineBreak.size()));
        } catch (RuntimeException e) {
            close();
            throw e;
        }
    }

    private List<Integer> idsOf(Bundle.Token token) {
        return token.text.isEmpty() ? token.ids : tokenize(token.text);
    }

    /** The runtime's C call would stop at a NUL, so another control character stands in for it. */
    public List<Integer> tokenize(String text) {
        int[] ids = LiteRtLm.tokenize(handle, LiteRtLm.bytes(text.replace('\0', '\1')));
        if (ids == null) {
            throw LiteRtLm.failure("tokenize");
        }
        List<Integer> tokens = new ArrayList<>(ids.length);
        for (int id : ids) {
            tokens.add(id);
        }
        return tokens;
    }

    /** The tokens that a text would have in the middle of a longer one. */
    public List<Integer> tokenizePiece(String text) {
        List<Integer> tokens = tokenize(addsSpace ? "\n" + text : text);
        return tokens.subList(addsSpace ? Math.min(tokenize("\n").size(), tokens.size()) : 0, tokens.size());
    }

    public String detokenize(List<Integer> tokens) {
        byte[] text = LiteRtLm.detokenize(handle, array(tokens));
        if (text == null) {
            throw LiteRtLm.failure("decode tokens");
        }
        return LiteRtLm.text(text);
    }

    public static int[] array(Collection<Integer> tokens) {
        return tokens.stream().mapToInt(Integer::intValue).toArray();
    }

    /** Opens a conversation whose template adds nothing, for a prompt that has been rendered already. */
    public Conversation converse(Sampler sampler, boolean constrained) {
        return open(sampler, Json.listOf(), Json.listOf(), null, Shared.VERBATIM_TEMPLATE, constrained);
    }

    /** Renders the messages with a template, or with the bundle's own if that is empty. */
    public String render(List<?> messages, List<?> tools, Boolean think, String template) {
        List<?> history = messages.subList(0, messages.size() - 1);
        try (Conversation conversation = open(Sampler.greedy(bundle), history, tools, think, template, false)) {
            return conversation.render(messages.get(history.size()));
        }
    }

    private Conversation open(
            Sampler sampler, List<?> history, List<?> tools, Boolean think, String template, boolean constrained) {
        int seed = sampler.seed == null ? ThreadLocalRandom.current().nextInt(Integer.MAX_VALUE) : sampler.seed;
        boolean streamsCalls = template.equals(Shared.VERBATIM_TEMPLATE) && !bundle.fence.isEmpty();
        return new Conversation(LiteRtLm.createConversation(
                handle, sampler.topK, sampler.topP, sampler.temperature, seed, listed(history), listed(tools),
                LiteRtLm.of(think), LiteRtLm.bytes(template), constrained, streamsCalls));
    }

    private static byte[] listed(List<?> items) {
        return LiteRtLm.bytes(items.isEmpty() ? "" : Json.write(items));
    }

    @Override
    public void close() {
        LiteRtLm.deleteEngine(handle);
    }
}
