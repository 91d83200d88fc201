package mobilize.android.internal.bundle;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.nio.BufferUnderflowException;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import mobilize.android.Backend;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.Header.Section;

/** What a bundle says of itself, read without the runtime. It may come from any tool. */
public final class Bundle {
    /** A token that the metadata gives as a text, or else as ids. */
    public static final class Token {
        public final String text;
        public final List<Integer> ids;

        Token(Proto token) {
            text = token.text(2);
            ids = token.message(1).integers(1);
            ids.removeIf(id -> id < 0);
        }
    }

    /** The markers around a thought. */
    public static final class Channel {
        public final String start;
        public final String end;

        Channel(Proto channel) {
            start = channel.text(2);
            end = channel.text(3);
        }
    }

    public final Header header;
    /** Empty for another tool's bundle. docs/formats.md lists its keys. */
    public final Map<String, Object> manifest;
    /** The preferred one comes first. */
    public final List<Backend> backends = new ArrayList<>();
    /** Null if the model can't call tools. */
    public final CallFormat calls;
    /** The marker from which the runtime holds a reply back until a call ends. It may be empty. */
    public final String fence;

    // These are fields of LiteRT-LM's LlmMetadata.
    public final Token start;
    public final List<Token> stops = new ArrayList<>();
    public final List<Channel> channels = new ArrayList<>();
    public final List<Integer> suppressed;
    public final int topK;
    public final float topP;
    public final float temperature;
    public final int context;
    public final String template;
    public final boolean thinks;
    public final String oldestRuntime;

    public static Bundle read(File file) throws IOException {
        try {
            return new Bundle(new Header(file));
        } catch (IndexOutOfBoundsException | BufferUnderflowException | IllegalArgumentException e) {
            throw Header.damaged("its header or metadata can't be read");
        }
    }

    private Bundle(Header header) throws IOException {
        this.header = header;
        byte[] stated = header.content(Section.DATA, Shared.MANIFEST_SECTION);
        manifest = Json.map(stated.length == 0 ? null : Json.parse(new String(stated, UTF_8)));
        Proto metadata = new Proto(header.content(Section.METADATA, null));
        start = new Token(metadata.message(1));
        metadata.forEach(2, stop -> stops.add(new Token(stop)));
        Proto sampler = metadata.message(4);
        topK = sampler.number(2).intValue();
        topP = sampler.number(3).floatValue() > 0 ? sampler.number(3).floatValue() : 1;
        temperature = sampler.number(4).floatValue() > 0 ? sampler.number(4).floatValue() : 1;
        context = metadata.number(5).intValue() > 0 ? metadata.number(5).intValue() : Shared.DEFAULT_CONTEXT;
        template = metadata.text(7);
        metadata.forEach(8, channel -> channels.add(new Channel(channel)));
        suppressed = metadata.message(9).integers(1);
        thinks = metadata.number(11).intValue() != 0;
        oldestRuntime = metadata.text(14);
        calls = manifest.isEmpty() ? CallFormat.declared(metadata.message(6)) : CallFormat.of(manifest);
        fence = CallFormat.fenceOf(metadata);
        readBackends();
        if (!runsOn(oldestRuntime) || Json.integer(manifest.get("schema"), 0) > Shared.MANIFEST_SCHEMA) {
            throw new MobilizeException(Kind.UNSUPPORTED, "The bundle was made for a newer library. Update the app.");
        }
    }

    private void readBackends() {
        String allowed = "";
        for (Section section : header.sections) { // Of several decoders, the runtime takes the last.
            String type = section.items.getOrDefault("model_type", Shared.DECODER);
            if (section.kind == Section.GRAPH && type.equalsIgnoreCase(Shared.DECODER)) {
                allowed = section.items.getOrDefault("backend_constraint", "cpu,gpu");
            }
        }
        for (String name : allowed.toUpperCase(Locale.ROOT).split(" *, *")) {
            if (name.equals("CPU") || name.equals("GPU")) {
                backends.add(Backend.valueOf(name));
            }
        }
        if (backends.isEmpty()) {
            throw new MobilizeException(
                    Kind.UNSUPPORTED, "This bundle has no language model for a CPU or a GPU. Choose another.");
        }
    }

    /** Whether the library's runtime is at least this version. */
    public static boolean runsOn(String oldest) {
        String[] own = Shared.RUNTIME_VERSION.split("\\.");
        String[] needed = oldest.replaceFirst("^[^0-9]+", "").split("[^0-9]+");
        for (int i = 0; i < Math.min(own.length, needed.length) && !needed[i].isEmpty(); i++) {
            if (Double.parseDouble(own[i]) != Double.parseDouble(needed[i])) {
                return Double.parseDouble(own[i]) > Double.parseDouble(needed[i]);
            }
        }
        return true;
    }

    /** Whether mobilize wrote the graph itself, and so knows how it behaves. */
    public boolean isDirect() {
        return "direct".equals(manifest.get("engine"));
    }

    /** The most tokens that a chat can be rewound by. */
    public long rewind() {
        return isDirect() ? Json.integer(manifest.get("rewind"), Long.MAX_VALUE) : 0;
    }

    /** The memory that mobilize predicted. Without a prediction, the file's size, which is the least it can take. */
    public long peakBytes() {
        return Json.integer(manifest.get("predicted_peak_bytes"), header.file.length());
    }

    /** The mark that the template puts inside a control token to keep it text. Empty if it does no such thing. */
    public String textMark() {
        return Json.text(manifest.get("text_mark"));
    }

    /** The markers of a thought. They are empty if the model has none. */
    public Channel thought() {
        return channels.isEmpty() ? new Channel(new Proto(new byte[0])) : channels.get(0);
    }
}
