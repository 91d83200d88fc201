package mobilize.support;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.security.KeyStore;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.CopyOnWriteArrayList;
import javax.net.ssl.HttpsURLConnection;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;
import org.junit.rules.ExternalResource;

/** An HTTPS server on loopback that can drop, stall and lie. This JVM trusts its certificate. */
public final class Server extends ExternalResource {
    public static final class Request {
        public String path;
        public int from;
        public String body;
        public byte[] file;
        public OutputStream out;

        public void head(int status, String... headers) throws IOException {
            String lines = String.join("\r\n", headers) + (headers.length == 0 ? "" : "\r\n");
            out.write(("HTTP/1.1 " + status + " Any\r\nConnection: close\r\n" + lines + "\r\n").getBytes(UTF_8));
        }

        /** Promises the rest of the file, and sends at most so many bytes. */
        public void send(int most) throws IOException {
            String range = "Content-Range: bytes " + from + "-" + (file.length - 1) + "/" + file.length;
            head(from == 0 ? 200 : 206, "Content-Length: " + (file.length - from), from == 0 ? "Server: test" : range);
            out.write(file, from, Math.min(most, file.length - from));
            out.flush();
        }
    }

    public interface Answer {
        void to(Request request) throws Exception;
    }

    public final Map<String, byte[]> files = new ConcurrentHashMap<>();
    /** How the next requests are answered, but for those of a catalog. After them, it is honest. */
    public final Queue<Answer> faults = new ConcurrentLinkedQueue<>();
    public final List<Request> requests = new CopyOnWriteArrayList<>();
    private final int port;
    private ServerSocket socket;

    /** With 0, the system chooses the port. */
    public Server(int port) {
        this.port = port;
    }

    @Override
    protected void before() throws Exception {
        char[] password = "secret".toCharArray();
        KeyStore keys = KeyStore.getInstance(new File(System.getProperty("bundles"), "server.p12"), password);
        KeyManagerFactory own = KeyManagerFactory.getInstance("PKIX");
        own.init(keys, password);
        TrustManagerFactory trusted = TrustManagerFactory.getInstance("PKIX");
        trusted.init(keys);
        SSLContext tls = SSLContext.getInstance("TLS");
        tls.init(own.getKeyManagers(), trusted.getTrustManagers(), null);
        HttpsURLConnection.setDefaultSSLSocketFactory(tls.getSocketFactory());
        socket = tls.getServerSocketFactory().createServerSocket(port, 50, InetAddress.getLoopbackAddress());
        new Thread(() -> {
            try {
                while (true) {
                    Socket client = socket.accept();
                    new Thread(() -> serve(client)).start();
                }
            } catch (IOException closed) {
                return;
            }
        }).start();
    }

    @Override
    public void after() {
        try {
            socket.close();
        } catch (IOException e) {
            throw new AssertionError(e);
        }
    }

    public String url(String name) {
        return "https://127.0.0.1:" + socket.getLocalPort() + "/" + name;
    }

    /** The first byte that each request for a bundle has asked for. */
    public List<Integer> starts() {
        return requests.stream().filter(each -> each.path.endsWith(".litertlm")).map(each -> each.from).toList();
    }

    private void serve(Socket client) {
        try (client) {
            BufferedReader in = new BufferedReader(new InputStreamReader(client.getInputStream(), "ISO-8859-1"));
            Request request = new Request();
            request.path = in.readLine().split(" ")[1].substring(1);
            Map<String, String> headers = new TreeMap<>(String.CASE_INSENSITIVE_ORDER);
            for (String line = in.readLine(); !line.isEmpty(); line = in.readLine()) {
                headers.put(line.split(": ")[0], line.split(": ")[1]);
            }
            byte[] body = new byte[Integer.parseInt(headers.getOrDefault("Content-Length", "0"))];
            for (int i = 0; i < body.length; i++) {
                body[i] = (byte) in.read();
            }
            request.body = new String(body, UTF_8);
            request.from = Integer.parseInt(headers.getOrDefault("Range", "0").replaceAll("[^0-9]", ""));
            request.file = files.get(request.path);
            request.out = client.getOutputStream();
            requests.add(request);
            Answer fault = request.path.endsWith(".json") ? null : faults.poll();
            if (fault != null) {
                fault.to(request);
            } else if (request.file == null) {
                request.head(404, "Content-Length: 0");
            } else {
                request.send(Integer.MAX_VALUE);
            }
        } catch (Exception e) {
            return; // The client has gone.
        }
    }
}
